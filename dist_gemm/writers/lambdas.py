"""The host half of csrc/writers/with_lambdas.cuh, which gives any writer a call's lambdas."""

from dataclasses import dataclass, replace

from dist_gemm.backends.gpu import KernelLaunch
from dist_gemm.epilogue.program import ROLES
from dist_gemm.jit.arguments import Struct, Wide
from dist_gemm.jit.source import template
from dist_gemm.matrices import Matrices
from dist_gemm.writers.base import OutputWriter, Site, Step
from dist_gemm.writers.deferred import DeferredWriter, can_defer
from dist_gemm.writers.epilogue import (
    epilogue_params,
    epilogue_type,
    lambda_definitions,
    lambda_params,
    lambda_type,
)


def with_lambdas(writer: OutputWriter, site: Site) -> OutputWriter:
    """In a reduce-scatter, only `partial_epilogue` is applied to tiles."""
    if can_defer(writer, site):
        return DeferredWriter()
    problem, lambdas = site.problem, site.problem.lambdas
    if lambdas is None or (problem.scatter and not lambdas.partial_epilogue):
        return writer
    in_registers = getattr(writer, "register_based_epilogue", True)
    return _WithLambdas(
        _NoWriter() if lambdas.store and not problem.scatter else writer, in_registers
    )


class _NoWriter(OutputWriter):
    header = "writers/with_lambdas.cuh"

    def _device_type(self, site: Site) -> str:
        return "NoWriter"

    def _params(self, site: Site) -> Struct:
        return {"unused": Wide(0)}


@dataclass(frozen=True)
class _WithLambdas(OutputWriter):
    header = "writers/with_lambdas.cuh"

    inner: OutputWriter
    in_registers: bool

    def _definitions(self, site: Site) -> str:
        own = lambda_definitions(site.problem, _roles(site))
        return f"#include <{self.inner.header}>\n{own}{self.inner._definitions(site)}"

    def _device_type(self, site: Site) -> str:
        problem, roles = site.problem, _roles(site)
        return template(
            "WithLambdas",
            "Config",
            self.inner._device_type(_inner_site(site)),
            "RegisterWalk<Config>" if self.in_registers else "StagedWalk<Config>",
            epilogue_type(_addends(site)),
            *(lambda_type(problem, role if role in roles else None) for role in ROLES),
        )

    def _params(self, site: Site) -> Struct:
        problem, roles = site.problem, _roles(site)
        return {
            "inner": self.inner._params(_inner_site(site)),
            "addends": {
                "epilogue": epilogue_params(_addends(site)),
                "shape": [problem.m, problem.n],
            },
            **{role: lambda_params(problem, role if role in roles else None) for role in ROLES},
        }

    def _steps(self, site: Site, gemm: KernelLaunch) -> list[Step]:
        return self.inner._steps(_inner_site(site), gemm)


def _roles(site: Site) -> tuple[str, ...]:
    return ROLES[:1] if site.problem.scatter else ROLES


def _addends(site: Site) -> Matrices:
    return _without_addends(site.matrices) if site.problem.scatter else site.matrices


def _inner_site(site: Site) -> Site:
    return site if site.problem.scatter else replace(site, matrices=_without_addends(site.matrices))


def _without_addends(matrices: Matrices) -> Matrices:
    return replace(matrices, bias=None, residual=None)
