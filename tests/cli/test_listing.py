from dipmark_vllm.cli.listing import print_rows


def test_piped_cells_are_whole_and_are_not_taken_for_markup(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    names = ["[bold]a[/b] :smile:", "long " * 60 + "name"]
    rows = [{"name": name, "note": None, "count": 1} for name in names]
    print_rows(rows, {"name": "name", "note": "note", "count": "count"}, as_json=False)
    heading, *lines = capsys.readouterr().out.splitlines()
    assert heading.split() == ["name", "count"]
    assert lines == [f"{name:<{len(names[1])}}  1" for name in names]
