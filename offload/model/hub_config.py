"""Loads the configuration of a Hugging Face model."""

import json
import tempfile
from pathlib import Path
from typing import Any


def load_hub_config(transformers: Any, name: str) -> Any:
    """Takes a name on the Hub, a folder or a JSON file. A model's own code is never run."""
    file = Path(name, "config.json") if Path(name).is_dir() else Path(name)
    if not file.is_file():
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    # transformers refuses the byte-order mark that Windows editors add, so it is given a clean copy.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(json.loads(file.read_bytes())))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
