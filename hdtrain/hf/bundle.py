"""One self-contained file out of a module and the modules of ours that it imports."""

import ast
from importlib.util import find_spec, resolve_name
from pathlib import Path

_OURS = ("hdtrain", "hdkernels")


def bundled(module: str) -> str:
    """All of them share one namespace there, so no two may define one name differently."""
    imports: dict[str, None] = {}
    bodies: dict[str, str] = {}

    def visit(name: str) -> str:
        spec = find_spec(name)
        assert spec is not None and spec.origin is not None
        source = Path(spec.origin).read_text(encoding="utf-8")
        tree = ast.parse(source)
        statements = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in statements:
            origin = (
                resolve_name("." * node.level + (node.module or ""), spec.parent)
                if isinstance(node, ast.ImportFrom)
                else ""
            )
            if not origin.startswith(_OURS):
                imports[ast.unparse(node)] = None
            elif origin not in bodies:
                visit(origin)
        summary = ast.get_docstring(tree) or ""
        comment = "".join(f"# {line}".rstrip() + "\n" for line in summary.splitlines() if name != module)
        bodies[name] = f"{comment}\n\n" + "\n".join(source.splitlines()[statements[-1].end_lineno :]).strip()
        return summary

    summary = visit(module)
    return f'"""{summary}\n"""\n\n' + "\n".join(sorted(imports)) + "\n\n\n" + "\n\n\n".join(bodies.values()) + "\n"
