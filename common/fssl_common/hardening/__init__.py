"""Taking a backdoor out of an encoder with a few unlabelled pictures. Attackers that know the defense use it too."""
