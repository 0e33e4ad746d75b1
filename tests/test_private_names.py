"""Every private name of another library that the source relies on. Check these first when raising an upper bound."""

import ast
import inspect
import re
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

ROOT = Path(__file__).parents[1]
LIBRARIES = ("diffusers", "lightning", "peft", "torch")
# NamedTuple's public methods, and the ends of two file names.
NOT_THEIRS = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_high_noise", "_low_noise"}

# By the module or class that has them.
PRIVATE_NAMES = {
    "accelerate.hooks": ["_hf_hook", "_old_forward"],
    "diffusers.configuration_utils": ["_class_name"],
    "diffusers:ModelMixin": ["_name_or_path"],
    "diffusers.hooks": ["_helpers"],
    "diffusers.hooks:HookRegistry": ["_diffusers_hook", "_fn_refs"],
    "diffusers.models.transformers.transformer_wan:WanAttnProcessor": ["_attention_backend", "_parallel_config"],
    "diffusers:WanPipeline": [
        "_execution_device",
        "_get_t5_prompt_embeds",
        "_optional_components",
        *("_attention_kwargs", "_current_timestep", "_guidance_scale", "_interrupt", "_num_timesteps"),
    ],
    "diffusers:WanTransformer3DModel": [
        "_gradient_checkpointing_func",
        *("_cache_config", "_cp_plan", "_keep_in_fp32_modules", "_no_split_modules", "_repeated_blocks"),
    ],
    "lightning.pytorch.loops.training_epoch_loop": ["_batches_that_stepped"],
    "torch": ["_C", "_addmm_activation", "_dynamo", "_scaled_mm"],
    "torch._C": ["_SetExcludeDispatchKeyGuard"],
    "torch.distributed": ["_functional_collectives"],
    "torch.nn:Module": ["_apply", "_forward_hooks", "_forward_pre_hooks"],
    "torch.utils": ["_python_dispatch", "_pytree"],
    "torch.utils._pytree": ["_register_namedtuple"],
    "torch:ops.aten": [
        "_scaled_dot_product_cudnn_attention",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention_for_cpu_backward",
    ],
}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


@cache
def private_words(module):
    return set(re.findall(r"[.\"](_\w+)", inspect.getsource(module)))


def has(owner, name):
    """An instance's attribute, or a key of a config, shows only in the source of its owner's module."""
    if hasattr(owner, name):
        return True
    if hasattr(owner, "__path__"):
        return find_spec(f"{owner.__name__}.{name}") is not None
    return name in private_words(inspect.getmodule(owner))


def members(class_node):
    """The names that a class defines, in its body or on `self`."""
    names = {node.name for node in class_node.body if isinstance(node, ast.FunctionDef)}
    statements = [node for node in class_node.body if isinstance(node, ast.Assign | ast.AnnAssign)]
    names |= {node.id for statement in statements for node in ast.walk(statement) if is_stored(node, ast.Name)}
    on_self = [node for node in ast.walk(class_node) if is_stored(node, ast.Attribute)]
    return names | {node.attr for node in on_self if is_self(node.value)}


def is_self(node):
    return isinstance(node, ast.Name) and node.id == "self"


def is_stored(node, kind):
    return isinstance(node, kind) and isinstance(node.ctx, ast.Store)


def foreign_names(module, tree, inherited=frozenset()):
    """Private names that a module uses and does not define, or that it overrides in a library's class.

    `inherited` are the names that our own base classes may have given to `self`.
    """
    used, ours, theirs = set(), set(NOT_THEIRS), set()
    nodes = list(ast.walk(tree))
    in_f_strings = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            if not (node.attr in inherited and is_self(node.value)):
                used.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in in_f_strings:
            used.add(node.value)  # getattr's argument, or a config's key
        elif isinstance(node, ast.keyword):
            used.add(node.arg or "")
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names]
            theirs.update(part for path in paths if path[0] in LIBRARIES for part in path)
        elif isinstance(node, ast.ClassDef):
            own = set(filter(is_private, members(node)))
            ours |= {node.name, *own}
            if own and node.bases:
                bases = getattr(getattr(import_module(module), node.name, None), "__mro__", ())
                bases = [base for base in bases if base.__module__.partition(".")[0] in LIBRARIES]
                theirs |= {name for name in own if any(has(base, name) for base in bases)}
    return set(filter(is_private, (used - ours) | theirs))


def trees_of(package, root):
    files = sorted((root / package).rglob("*.py"))
    names = (".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__") for file in files)
    return {name: ast.parse(file.read_bytes()) for name, file in zip(names, files, strict=True)}


def test_the_list_is_what_the_source_uses():
    trees = trees_of("mev_wan", ROOT) | trees_of("mev_kernels", ROOT / "kernels")
    classes = [node for tree in trees.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    inherited = {name for node in classes for name in members(node)}
    found = {name: module for module, tree in trees.items() for name in foreign_names(module, tree, inherited)}
    listed = {name for names in PRIVATE_NAMES.values() for name in names}
    assert {name: module for name, module in found.items() if name not in listed} == {}
    assert listed - found.keys() == set()


@pytest.mark.parametrize(("owner", "names"), PRIVATE_NAMES.items())
def test_each_name_exists(owner, names):
    assert [name for name in names if not has(resolve_name(owner), name)] == []


def test_each_way_of_using_a_name_is_found():
    source = """
from torch._a import b
class Ours:
    def _own(self): return self._own, model._b, getattr(model, "_c"), f"{self}_text"
"""
    assert foreign_names("", ast.parse(source)) == {"_a", "_b", "_c"}
    assert not has(torch.nn.Module, "_forward_hook")
