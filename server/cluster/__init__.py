"""Workers on other machines: `rolloutd worker`, and Ray."""
