"""One run for each mirror. The run's folder and the mirror hold the same token, which a restore replaces."""

import json
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hdtrain.checkpoint.mirror.store import Copy, MirrorStore, Saved
from hdtrain.errors import UserError, require, without_secrets
from hdtrain.files import is_url, url_below, write_whole

VERSION = 1
STATE = ".mirror"  # a folder in run.dir
OWNER = f"{STATE}/owner.json"


def is_claimed(store: MirrorStore, folder: Path, local: Sequence[Saved], copies: Sequence[Copy]) -> bool:
    """Whether the mirror names the run in `folder` as its owner. It refuses one that this run may not claim."""
    own, taken = _recorded(folder, "token"), f"checkpoint.mirror is {store.url}, which holds"
    if (text := store.read(OWNER)) is None:
        is_related = {each.text for each in local} & {copy.text for copy in copies}
        require(is_related or not (local and copies), f"{taken} checkpoints of another run. Choose another mirror.")
        return False
    release = f"delete {url_below(store.url, OWNER)}"
    try:
        record = json.loads(text)
        require(record["version"] <= VERSION, f"{store.url} is from a later release. Upgrade hdtrain.")
        token, other = record["token"], Path(record["folder"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"The mirror's record of its owner is damaged. If it is this run's, {release}.") from None
    is_here = os.path.realpath(other) == os.path.realpath(folder)
    if token == own and (is_here or _recorded(other, "token") != own):  # else the folder was copied, not moved
        return is_here and recorded_url(folder) == _lasting(store.url)
    require(
        is_here,
        f"{taken} the run {other}. Choose another mirror. If that run has ended, and is to go on in an empty run.dir "
        f"here, {release}.",
    )
    require(
        not local,
        f"{taken} another run that had this run.dir. To go on with that run, move {folder} away, and it is restored. "
        f"If this is that run, and has only lost {OWNER}, {release}. Else choose another mirror.",
    )
    return False


def claim(store: MirrorStore, folder: Path) -> None:
    """The folder first: a kill in between leaves a claim that can be made again."""
    token = _recorded(folder, "token") or uuid.uuid4().hex
    record = {"version": VERSION, "token": token, "folder": os.path.abspath(folder), "url": _lasting(store.url)}
    (folder / STATE).mkdir(parents=True, exist_ok=True)
    write_whole(folder / OWNER, text := json.dumps(record, indent=1) + "\n")
    store.write(OWNER, text.encode())


def recorded_url(folder: Path) -> str | None:
    """The run's last mirror, without its secrets."""
    return _recorded(folder, "url")


def _lasting(url: str) -> str:
    return without_secrets(url) if is_url(url) else os.path.abspath(os.path.expanduser(url))


def _recorded(folder: Path, name: str) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((folder / OWNER).read_bytes())[name])
    return None
