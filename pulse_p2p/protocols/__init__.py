"""All that a node decides, with no I/O and no clock. Each folder imports only those above it here.

records     what is signed, stored and passed around
messages    what nodes say to each other
trust       which records and which peers to believe
policy      what to make, keep and fetch
scheduler   who sends which chunk when
core        the node's state machine, which puts the others to work
"""
