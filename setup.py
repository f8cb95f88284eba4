"""pyproject.toml cannot find the packages by itself, since this folder is the top one."""

from setuptools import find_packages, setup

inner = find_packages(include=["engine*", "nodes*", "ui*"])
setup(packages=["tagloom", "tagloom.web", *(f"tagloom.{name}" for name in inner)])
