"""Workers on another machine: what keeps them there, and `rolloutd worker`."""
