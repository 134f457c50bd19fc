"""Tells the onnx package about the operators of our domain."""

import importlib

from onnx import defs

from . import _C

_Option = defs.OpSchema.FormalParameterOption
_OPTIONS = (_Option.Single, _Option.Optional, _Option.Variadic)


def register_schemas() -> None:
    """Registers the `ortt` operators, so that `onnx.checker` checks the nodes that use them.

    Calling it again does nothing.
    """
    # Importing onnx.reference fails once two domains have an operator of the same name. torch's
    # exporter needs that module, so it is imported first.
    importlib.import_module("onnx.reference")
    for name, doc, inputs, outputs, attributes, types in _C.schemas():
        if defs.has(name, _C.DOMAIN):
            continue
        schema = defs.OpSchema(
            name,
            _C.DOMAIN,
            1,
            doc,
            inputs=[_parameter(*port) for port in inputs],
            outputs=[_parameter(*port) for port in outputs],
            type_constraints=[(variable, allowed, "") for variable, allowed in types.items()],
            attributes=[
                defs.OpSchema.Attribute(
                    key, getattr(defs.OpSchema.AttrType, kind.upper()), text, required=bool(needed)
                )
                for key, kind, text, needed in attributes
            ],
        )
        defs.register_schema(schema)


def _parameter(name: str, kind: str, doc: str, arity: int) -> defs.OpSchema.FormalParameter:
    return defs.OpSchema.FormalParameter(
        name, kind, doc, param_option=_OPTIONS[arity], is_homogeneous=kind != "any", min_arity=0
    )
