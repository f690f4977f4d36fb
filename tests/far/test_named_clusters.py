"""All of it works when the coordinator outlives the script."""


def test_a_saved_gang_in_a_built_environment_is_collected_by_the_next_script(index, desk):
    start = 'cluster = attach("scan"); group = add_workers(LocalManager(2, packages=["alpha<2"]), name="cpu")\n'
    program = 'lambda: hold("gate") or (os.environ["RANK"], __import__("alpha").VERSION)'
    desk.run(f'{start}cluster.saved["gang"] = remote_gang({program}, group)')
    desk.open()
    assert desk.run(f'{start}print(cluster.saved["gang"].result())').stdout == "[('0', '1.0'), ('1', '1.0')]\n"


def test_an_item_of_a_named_map_gets_more_memory(slurm_cgroup, desk):
    source = """
        attach("scan")
        add_workers(SlurmManager(1, memory="150M", max_memory="300M"))
        print(pmap(lambda size: len(b"x" * (size << 20)) and my_id(), [1, 170, 1], name="map"))
    """
    assert desk.run(source).stdout == "[2, 3, 2]\n"
