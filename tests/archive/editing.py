"""Changes the members of a saved file."""

import hashlib
import io
import json
import zipfile


def members_of(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def edited(content, changes=None, **facts):
    """With members replaced, or removed where None, and with checksums that match again."""
    members = {name: data for name, data in (members_of(content) | (changes or {})).items() if data is not None}
    manifest = json.loads(members.pop("manifest.json")) | facts
    manifest["sha256"] = {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
    return zipped(members | {"manifest.json": json.dumps(manifest)})


def reworded(content, old, new):
    text = members_of(content)["program.json"].decode()
    assert old in text
    return edited(content, {"program.json": text.replace(old, new).encode()})
