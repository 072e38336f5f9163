from nacl.signing import SigningKey

from pulse_p2p.protocols.records.addresses import peer_id_from_key


def peer_id_from_seed(seed):
    return peer_id_from_key(bytes(SigningKey(seed).verify_key))
