"""What the server, the clients and the lab share: settings, weights, the wire, models, data and tasks."""
