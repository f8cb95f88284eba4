from tagloom.engine.files import remove_unfinished


def test_what_a_killed_safetensors_write_leaves_is_cleared(tmp_path):
    (saves := tmp_path / "saves").mkdir()
    for name in (".tmpLpxi5p", ".tmp-notes.txt", "run-000002.safetensors"):
        (saves / name).touch()
    remove_unfinished(tmp_path)
    assert {path.name for path in saves.iterdir()} == {".tmp-notes.txt", "run-000002.safetensors"}
