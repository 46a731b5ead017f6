import os
from pathlib import Path

from lightning_ctc._files import replacing


def test_a_file_is_replaced_whole_and_keeps_its_links_and_permissions():
    Path("plain.txt").touch()
    Path("real.txt").write_text("old")
    Path("real.txt").chmod(0o600)
    Path("link.txt").symlink_to("real.txt")
    for name in ("link.txt", "new.txt"):
        with replacing(Path(name)) as temporary:
            temporary.write_text("new")
            assert name == "new.txt" or Path(name).read_text() == "old"
    assert Path("link.txt").is_symlink() and Path("real.txt").read_text() == "new"
    assert Path("real.txt").stat().st_mode & 0o777 == 0o600
    assert Path("new.txt").stat().st_mode == Path("plain.txt").stat().st_mode


def test_a_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    with replacing(Path("pipe")) as target:
        assert target == Path("pipe")
    assert Path("pipe").is_fifo()
