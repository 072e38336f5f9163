"""Rollouts from volunteers. One request passes through these in order, and back:

client      the trainer asks the gateway, over HTTP
gateway/    takes the request, and carries out the decisions about it
core/       decides who gets it, validates the reply, and decides whether that counts
volunteer   has a backend from engines/ generate the reply, and signs it
checks/     compares a share of the replies with the gateway's own copy of the model
"""
