"""Each pass gets the form of IR that it needs, or the pipeline is refused."""

import re

import pytest
from xdsl.passes import ModulePass

import tilec
from tilec.dialects.forms import Form
from tilec.errors import ArgumentError

DEFAULT = tilec.Pipeline.default()


class Silent(ModulePass):
    name = "silent"

    def apply(self, ctx, op):
        pass


class OnLayouts(Silent):
    name = "on-layouts"
    needs = Form.LAID_OUT.up_to(Form.EXCHANGED)


@pytest.fixture
def kernel(examples):
    return tilec.load(examples / "vector_add.tile").vector_add


def moved(name, before):
    return DEFAULT.without(name).insert_before(before, name)


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        # These two would compile: the first with copies in place of TMA, the second with races.
        (
            moved("bound-accesses", before="lower-to-sm"),
            "bound-accesses needs the form `lowered`, but the IR is `scheduled` after schedule-grid",
        ),
        (
            moved("insert-barriers", before="lower-collectives"),
            "insert-barriers needs the form `planned`, but the IR is `folded` after fold-exponents",
        ),
        (
            moved("fuse-stages", before="simplify"),
            "fuse-stages needs the form `written to specialized`, "
            "but the IR is `reported` after lower-messages",
        ),
        (
            DEFAULT.insert_after("pad-tiles", "pad-tiles"),
            "pad-tiles#2 needs the form `regrouped`, but the IR is `padded` after pad-tiles",
        ),
        (
            DEFAULT.insert_before("fuse-stages", OnLayouts),
            "on-layouts needs the form `laid out to exchanged`, but the IR is `written` after the frontend",
        ),
    ],
)
def test_a_wrong_order_is_refused_before_any_pass_runs(kernel, pipeline, message):
    ran = []
    with pytest.raises(ArgumentError, match=re.escape(message)):
        kernel.compile(pipeline=pipeline.observed_by(lambda label, *_: ran.append(label)))
    assert not ran


def test_a_pass_that_declares_nothing_goes_anywhere(kernel):
    everywhere = (Silent(), *(step for usual in DEFAULT.passes for step in (usual, Silent())))
    assert kernel.compile(pipeline=tilec.Pipeline(everywhere)).ptx == kernel.compile().ptx


def test_a_plugin_goes_wherever_it_gets_what_it_needs():
    def fits_after(label):
        try:
            DEFAULT.insert_after(label, OnLayouts).check_complete()
        except ArgumentError:
            return False
        return True

    labels = DEFAULT.labels
    expected = labels[labels.index("assign-layouts") : labels.index("plan-shared-memory")]
    assert list(filter(fits_after, labels)) == expected


def test_part_of_a_pipeline_may_skip_ahead_but_not_go_back():
    def part(*names):
        return tilec.Pipeline(tuple(DEFAULT.passes[DEFAULT.labels.index(name)] for name in names))

    part("pad-tiles", "lower-to-sm").check_order(may_skip=True)
    with pytest.raises(ArgumentError, match="pad-tiles needs the form `regrouped`, but the IR is `lowered`"):
        part("lower-to-sm", "pad-tiles").check_order(may_skip=True)
