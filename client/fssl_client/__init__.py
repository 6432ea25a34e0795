"""An independent client, honest or malicious."""
