"""`headrace bench`, which checks the sharded step on this machine, and times its links."""
