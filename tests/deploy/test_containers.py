from support.containers import docker_answers


def test_a_docker_client_without_an_engine_does_not_count(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    assert not docker_answers()
