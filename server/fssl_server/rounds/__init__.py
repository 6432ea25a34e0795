"""Who takes part in a round, when it closes, and the run that joins the server's parts up."""
