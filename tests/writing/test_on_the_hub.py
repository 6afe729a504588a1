"""Adding, comparing and restoring in a repo, whose history holds the versions."""

import shutil

import pytest

from cocoshard import CocoshardError
from support.hub import hub_client
from support.weeks import Shot, seen_of, write_week


def owners(client, repo_id):
    seen = seen_of(client.stock_rows(repo_id), ["cat", "owl"])
    return {shade: (row.source, row.objects[0][0]) for shade, row in seen.items()}


def test_a_repo_grows_and_goes_back(hub, client, repo_id, tmp_path):
    url = f"hf://datasets/{repo_id}"
    client.build(write_week(tmp_path / "w1", [Shot(1), Shot(2)]), url)
    shutil.rmtree(tmp_path / "w1")
    later = write_week(tmp_path / "w2", [Shot(2, [("owl", 1)]), Shot(3)])
    assert client.add(url, later).changes == {"added": 1, "removed": 0, "changed": 1, "moved": 0}
    assert owners(client, repo_id) == {1: ("w1", "cat"), 2: ("w2", "owl"), 3: ("w2", "cat")}
    files = hub.repos[repo_id].files
    client.add(url, later)
    assert hub.repos[repo_id].files == files
    assert client.diff(url).images[0]["details"] == ["1 object relabelled (cat to owl)"]
    assert client.info(f"{url}@1").rows == {"train": 2}
    assert client.verify(url, against=later).differences == ()
    assert client.restore(url).version == 3
    assert owners(client, repo_id) == {1: (None, "cat"), 2: (None, "cat")}
    client.restore(url)
    assert client.build(url, url, where="category=owl").changes["removed"] == 2
    assert owners(client, repo_id) == {2: ("w2", "owl")}


@pytest.mark.parametrize("remedy", ["add", "allow_loss"])
def test_a_push_stops_at_what_was_added_on_the_hub(client, repo_id, tmp_path, out, remedy):
    client.add(out, write_week(tmp_path / "w1", [Shot(1)]))
    client.push(out, repo_id)
    client.add(f"hf://datasets/{repo_id}", write_week(tmp_path / "w2", [Shot(2)]))
    with pytest.raises(CocoshardError, match="has w2, which this push would take away"):
        client.push(out, repo_id)
    assert len(owners(client, repo_id)) == 2
    if remedy == "add":
        client.add(out, tmp_path / "w2")
    result = client.push(out, repo_id, allow_loss=remedy == "allow_loss")
    names = [name for name, _ in owners(client, repo_id).values()]
    assert names == (["w1", "w2"] if remedy == "add" else ["w1"])
    assert ("had w2, which this push took away" in str(result.notes)) == (remedy != "add")


@pytest.mark.parametrize("route", ["create", "commit"])
def test_an_add_that_is_overtaken_loses_nothing(hub, client, repo_id, tmp_path, route):
    url = f"hf://datasets/{repo_id}"
    weeks = [write_week(tmp_path / f"w{n}", [Shot(n)]) for n in (1, 2)]
    with hub_client(hub, tmp_path / "home") as other:

        def overtake():
            hub.lock.release()  # The stand-in answers one request at a time.
            try:
                other.add(url, weeks[0])
            finally:
                hub.lock.acquire()

        hub.on(route, overtake)
        with pytest.raises(CocoshardError, match="Conflict"):
            client.add(url, weeks[1])
    client.add(url, weeks[1])
    assert owners(client, repo_id) == {1: ("w1", "cat"), 2: ("w2", "cat")}
