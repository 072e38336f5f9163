"""The trainer's endpoint, with the API in front and volunteers behind. core/ makes the decisions.

settings    what the owner may choose
service     puts it together, as the role of a node
backend     takes the API's requests, and carries out the dispatcher's actions
routes      the routes that only a gateway has
versions    what the gateway needs to know of the run's versions
sessions    the connections to volunteers
checking    hands replies to the verifier, which alone needs torch
tally       each volunteer's totals and state, saved in the next two
accounts    the durable record of who made which reply
evidence    the replies for which volunteers were dropped
"""
