"""The files that stand for the project where there is no driver to ask."""


def test_a_snapshot_has_all_code_that_could_be_imported_and_nothing_else(project):
    project.write({
        "used/__init__.py": "def f():\n    import os, space.leaf as leaf",
        "used/table.csv": "",
        "unused.py": "",
        "space/leaf.py": "",
        "results/old.py": "",
        "data.txt": "",
    })  # fmt: skip
    project.run("""
        import numpy, used
        from workers.snapshot.taking.include import project_files
        packages, data, _ = project_files(["data.txt"])
        here = {path for path, origin in packages.items() if origin.startswith(os.getcwd())}
        assert here == {"script.py", "used/__init__.py", "unused.py", "space/leaf.py"}, here
        assert not any(path.startswith(("numpy", "workers", "os")) for path in packages)
        assert data == {"data.txt": os.path.abspath("data.txt")}
    """)
