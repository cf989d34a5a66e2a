"""Reading target profiles."""

import os
import tomllib
from pathlib import Path

from optimizer.targets.target import Target


def load_target(name: str | os.PathLike[str]) -> Target:
    profile = tomllib.loads((Path(__file__).parent / f"{name}.toml").read_text(encoding="utf-8-sig"))
    return Target(str(name), tuple(profile["pipeline"]), tuple(profile.get("passes", ())), profile.get("options", {}))
