"""The test bed: experiments that know who is malicious, and the tools of the `fssl` command."""
