"""Workers whose Python is not the script's."""

import json

from tests.fixtures.far import write_files
from tests.fixtures.index import metadata


def installed(package, version, module):
    info = f"{package}-{version}.dist-info"
    return {f"{info}/METADATA": metadata(package, version), f"{info}/RECORD": f"{module}.py,,\n", f"{module}.py": ""}


def test_a_package_of_another_version_is_named_once_and_only_if_it_is_used(project, tmp_path):
    site = tmp_path / "site-packages"
    for folder, version, build in (site, "1.0", "3+cpu"), (project.far_packages, "2.0", "3"):
        write_files(folder, installed("fit_kit", version, "fk") | installed("idle", version, "idle"))
        write_files(folder, installed("same", build, "same"))
    source = """
        def use(_):
            import fk, same
        sys.path.append(os.path.abspath("../site-packages"))
        add_workers(far(2))
        everywhere(use, 0)
    """
    (line,) = project.run(source).stderr.splitlines()
    assert "a call uses fit-kit 2.0 on a worker, and your script has 1.0" in line


def test_an_editable_project_has_its_version_and_entry_points(project, tmp_path):
    site, info = tmp_path / "site-packages", "lab_tool-0.3.dist-info"
    files = {
        f"{info}/METADATA": metadata("lab-tool", "0.3"),
        f"{info}/entry_points.txt": "[lab.models]\nlinear = labtool:linear\n",
        f"{info}/direct_url.json": json.dumps({"url": project.folder.as_uri(), "dir_info": {"editable": True}}),
    }
    write_files(site, files)
    project.write({"labtool.py": "def linear():\n    return 7\n"})
    source = """
        from importlib.metadata import entry_points, version
        sys.path.append(os.path.abspath("../site-packages"))
        add_workers(far())
        print(pmap(lambda _: (version("Lab_Tool"), [one.load()() for one in entry_points(group="lab.models")]), [0]))
        print(type(error_of(pmap, version, ["no-such"])).__name__)
    """
    assert project.run(source).stdout == "[('0.3', [7])]\nPackageNotFoundError\n"
