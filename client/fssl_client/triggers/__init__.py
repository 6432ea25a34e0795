"""What an attacker stamps on images."""
