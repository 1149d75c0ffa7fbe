"""The verifiers take what the compiler makes, and miss no step that is cut from its protocols."""

import pytest

import tilec
from tilec.dialects import sm, tile
from tilec.dialects.sm.protocol import Violation, verify_protocol
from tilec.passes.rewriting import erase, ops_in

STEPS = sm.AcquireOp | sm.FetchOp | sm.CopyOp | sm.PutOp | sm.PublishOp | sm.ReleaseOp | sm.TurnOp


@pytest.mark.parametrize(
    ("file", "target"),
    [
        ("matmul", "sm_80"),  # multistage
        ("matmul", "sm_90a"),  # releases that are a trip late
        ("attention", "sm_90a"),  # chained MMAs, ping-pong
        ("attention", "sm_100a"),  # an issuer
        ("narrow/fp8_block_matmul", "sm_90a"),  # bands
    ],
)
def test_every_step_of_a_protocol_is_needed(examples, file, target):
    modules = []
    pipeline = tilec.Pipeline.default().verifying_each().observed_by(lambda _, ir, __: modules.append(ir))
    tilec.load(examples / f"{file}.tile")[file.split("/")[-1]].compile(target=target, pipeline=pipeline)
    (stage,) = tile.stages_in(modules[-1])
    count = len(ops_in(stage, STEPS))
    assert count >= 4
    for number in range(count):
        cut = stage.clone()
        erase(ops_in(cut, STEPS)[number])
        with pytest.raises(Violation):
            verify_protocol(cut)
