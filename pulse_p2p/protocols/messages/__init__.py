"""What nodes say to each other.

`link` has the messages on a link, except for those that move chunks, which are in `transfer`.
`notice` has the one that tells where the gateway is.
"""
