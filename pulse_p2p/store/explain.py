"""What a held version changed, and what that cost."""

from pulse_p2p.codec.explain import Explanation, TensorCost, explain
from pulse_p2p.common.disk import Handle
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import diagnosed, open_patches, open_version


def explain_version(home: Home, manifest: Manifest) -> Explanation:
    """Explain its patch, replayed on the version before if that is held, or else its base."""
    with diagnosed(home, manifest):
        if home.has_patch(manifest):
            parent = home.held().get(manifest.version - 1)
            is_parent = parent and parent.digest == manifest.previous
            old = open_version(home, parent) if parent and is_parent else None
            explanation = explain(open_patches(home, [manifest])[0], old)
        else:
            explanation = _explain_base(home, manifest)
    explanation.version, explanation.step = manifest.version, manifest.step
    return explanation


def _explain_base(home: Home, manifest: Manifest) -> Explanation:
    blocks = home.blocks(manifest)
    layout, file = blocks.table.layout, Handle(blocks.path)
    costs = {tensor: TensorCost.of(tensor) for tensor in layout.tensors}
    for position, block in enumerate(layout.blocks):
        values = block.size_bytes // block.dtype.word_bytes
        costs[block.tensor].add(values, len(blocks.pack.envelope(file, position)), "dense")
    return Explanation(
        old_weights_id=None,
        weights_id=manifest.weights_id.hex(),
        model_bytes=manifest.model_bytes,
        size_bytes=manifest.base_bytes,
        files_bytes=sum(map(len, home.base_info(manifest).files.values())),
        removed=[],
        tensors=list(costs.values()),
    )
