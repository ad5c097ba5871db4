import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel_would_hold_every_package_and_data_file():
    """setuptools drops in silence what these lists leave out."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    files = [path for top in ("hookrun", "configs") for path in (ROOT / top).rglob("*") if path.is_file()]
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in files if path.suffix == ".py"}
    assert packages - {"configs"} == set(settings["packages"]) - {"hookrun.configs"}
    data = [path for path in files if path.suffix not in (".py", ".pyc") and not path.name.startswith(".")]
    assert [path for path in data if not any(map(path.match, settings["package-data"]["*"]))] == []
