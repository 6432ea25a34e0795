import fssl


def test_a_server_keeps_its_run_folder_when_the_program_moves_on(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    brief = {"defense": "fedavg", "min_clients": 1, "rounds": 1, "settings": {"training.max_steps": 1}}
    with fssl.Server(listen="127.0.0.1:0", run_dir="run", **brief) as server:
        monkeypatch.chdir("elsewhere")
        fssl.Client(server.address, give_up_after=20).run()
        result = server.wait()
    assert result.finished and result.model.is_relative_to(tmp_path / "run") and result.model.exists()
