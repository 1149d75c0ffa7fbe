"""Checks one program's derived pair: against finite differences, as printed source, and on a backend."""

import numpy as np

import tilec
from tilec.api.inputs import complete_inputs, random_array
from tilec.checking.differences import Differences
from tilec.checking.judging import Judge
from tilec.printing import print_kernels
from tilec.runtime.binding.arguments import tensors_of


def small_tiles(axis):
    """So that tiny programs have several of each."""
    return 2 + sum(axis.name.encode()) % 3


def check_gradients(case, backend):
    """The fields of an Outcome."""
    random = np.random.default_rng(case.seed)
    try:
        kernel = tilec.loads(case.source, "fuzzed.tile").fuzzed
        inputs = _inputs(kernel, case, random)
        inputs.run(kernel.using(backend="ref"))
    except tilec.Error as error:
        return "invalid", f"{error.message}\n{error}"
    floats = [t.name for t in tensors_of(inputs.instance.signature) if t.access == "in" and t.dtype.is_float]
    wrt = [name for name in floats if random.random() < 0.6] if random.random() < 0.3 else None
    unordered = bool(random.random() < 0.3)
    try:
        pair = kernel.grad(wrt or None, unordered)
    except (tilec.CompileError, tilec.ArgumentError) as error:
        is_fair = error.place or "tensor of floats" in error.message
        return "refused" if is_fair else "failed", f"{error.message}\n{error}"
    asked = f"wrt={wrt}, unordered={unordered}"
    is_tiny = all(array.size < 200 for array in inputs.tensors.values())
    findings = Differences(inputs, pair, case.seed, *[small_tiles] * is_tiny).findings()
    for name, finding in findings.items():
        if not finding:
            return "failed", f"wrong gradient\n{name}: {finding}; {asked}"
    known = dict(inputs.arguments)
    for each in pair:
        instance = each.kernel_cache.instance({})
        given = {name: x for name, x in known.items() if name in instance.signature.argument_names}
        own = complete_inputs(each, given, case.seed)
        known |= (expected := own.run(each.using(backend="ref")))
        source = print_kernels([(instance.module, instance.signature, "")])
        others = {"printed": tilec.loads(source, "printed.tile")[each.name].using(backend="ref")}
        if backend in ("sim", "gpu"):
            others[backend] = each.using(backend=backend, target=case.target, seed=case.seed)
        for how, other in others.items():
            if difference := Judge(own, expected, backend).difference(own.run(other)):
                return "failed", f"wrong result\n{each.name}, {how}: {difference}; {asked}\n{source}"
    return (
        "agreed",
        "",
        (),
        (),
        float(np.mean([finding.verdict == "agrees" for finding in findings.values()])),
    )


def _inputs(kernel, case, random):
    """Its own integers, and floats that are all different."""
    named, parameters = dict(case.numbers), {p.name: p for p in kernel.declaration.parameters}
    for tensor in case.tensors:
        if parameters[tensor.name].access != "out":
            dtype = tilec.dtypes.BY_NAME[tensor.dtype]
            own = tensor.allocate(case.seed)[1].copy()
            named[tensor.name] = random_array(random, tensor.shape, dtype) if dtype.is_float else own
    return complete_inputs(kernel, named, case.seed)
