"""The wire of verifiers' env server, and hosting for environments written for verifiers ("stock" ones).

Only `tasksets.py` and `classic.py` import verifiers, and only a hosted environment's processes import them.
"""
