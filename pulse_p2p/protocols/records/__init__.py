"""What is signed, stored and passed around, and how each is spelt in bytes.

`signed` has every signed record. A manifest describes its blobs by `metainfo`, and may name an
`origin`. An `invite` leads to a run, through `addresses`. `trust/` says which records to believe.
"""
