"""Classes that come from a file beside the pictures, where the folders give none."""

from collections import Counter
from pathlib import Path

from fssl_common.data import label_tables
from fssl_common.data.classes import spellings
from fssl_common.data.findings import Findings
from fssl_common.data.label_tables import LabelTable, PictureIndex, is_meant_for_labels, may_be_for_labels
from fssl_common.data.layout import split_words
from fssl_common.data.listing import Listing
from fssl_common.data.tree import Folder
from fssl_common.errors import DataError

TINY_IMAGENET_LABELS = "val_annotations.txt"
_MOST_TABLES = 8


def label_as_tiny_imagenet(listing: Listing) -> None:
    annotations = Path(listing.folder.path, TINY_IMAGENET_LABELS)
    if not annotations.is_file():
        return
    rows = [line.split() for line in annotations.read_text("utf-8-sig", "replace").splitlines()]
    classes = {row[0]: row[1] for row in rows if len(row) > 1}
    if missing := [path for path in listing.paths if Path(path).name not in classes]:
        raise DataError(f"{annotations} gives no class for {len(missing)} pictures, such as {missing[0]}.")
    listing.names = [classes[Path(path).name] for path in listing.paths]


def label_from_tables(listing: Listing, others: list[Listing], findings: Findings) -> dict[Path, LabelTable]:
    """Returns the tables that gave `listing` its classes. `others` are the data set's other splits."""
    paths, has_class_folders = _tables_near(listing), len(listing.classes) > 1
    if any(map(is_meant_for_labels, paths)) or len(paths) > _MOST_TABLES:  # Each picture may have a table of its own.
        paths = list(filter(may_be_for_labels, paths))[:_MOST_TABLES]
    tables = {}
    for path in paths:
        # A table for all splits is matched against them all, or train/1.png would take the row of test/1.png.
        shared = [] if split_words(path.stem) or path.is_relative_to(listing.folder.path) else others
        pictures = PictureIndex([picture for split in (listing, *shared) for picture in split.paths])
        table = _read(path, pictures, is_meant_for_labels(path) and not has_class_folders, findings)
        if table and (own := {place: name for place, name in table.labels.items() if place < len(listing.paths)}):
            tables[path] = LabelTable(own, table.splits, table.strangers)
    if has_class_folders:
        tables = {path: table for path, table in tables.items() if _overrules_folders(path, table, listing, findings)}
    if not (labels := _merged(tables, listing)):
        return {}
    findings.tables.update(map(str, tables))
    spelled = _one_spelling(Counter(labels.values()), findings)
    listing.names = [spelled.get(labels.get(place, "")) for place in range(len(listing.paths))]
    _warn_of_gaps(listing, tables, findings)
    return tables


def _overrules_folders(path: Path, table: LabelTable, listing: Listing, findings: Findings) -> bool:
    """The folders may be classes, or patients, or parts of a download."""
    pairs = {(listing.names[place], label) for place, label in table.labels.items()}
    if all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True)):
        return False  # It only repeats the folders.
    if path.stem.lower() != "labels":
        findings.warn(f"The classes are the folders' names. To take those in {path}, name it labels{path.suffix}.")
    return path.stem.lower() == "labels"


def _read(path: Path, pictures: PictureIndex, required: bool, findings: Findings) -> LabelTable | None:
    try:
        table = label_tables.read_table(path, pictures)
    except DataError as error:
        if required:
            raise
        findings.warn(f"No classes are taken from a table. {error}")
        return None
    if table is None and required:
        findings.warn(f"{path} names none of the pictures beside it, so it gives them no classes.")
    return table


def _tables_near(listing: Listing) -> list[Path]:
    """Among its files or in a folder above, but not those that are named for another split."""
    files, folders = list(listing.others), [listing.folder]
    above: Folder | None = listing.folder.parent
    while above:
        files += above.others
        folders.append(above)
        above = above.parent
    own = {word for folder in folders[:-1] for word in split_words(folder.name)}
    found = (Path(path) for path in sorted(files) if path.lower().endswith(label_tables.SUFFIXES))
    # A competition's sample submission holds made-up labels.
    tables = [path for path in found if "submission" not in path.stem.lower() and path.is_file()]
    return [path for path in tables if not own or not split_words(path.stem) or own & split_words(path.stem)]


def held_for_testing(tables: dict[Path, LabelTable]) -> set[int]:
    """The pictures that a `split` column, or a table's own name, sets apart."""
    places: set[int] = set()
    for path, table in tables.items():
        places |= {
            place
            for place, word in table.splits.items()
            if split_words(word) - {"tra"} and "tra" not in split_words(word)
        }
        if len(tables) > 1 and split_words(path.stem) and "tra" not in split_words(path.stem):
            places |= table.labels.keys()
    return places


def _merged(tables: dict[Path, LabelTable], listing: Listing) -> dict[int, str]:
    labels: dict[int, str] = {}
    for path, table in tables.items():
        for place, label in table.labels.items():
            if labels.setdefault(place, label) != label:
                raise DataError(
                    f"{path} gives {listing.paths[place]} the class {label!r}, but another table gives it "
                    f"{labels[place]!r}. Move one of the tables away."
                )
    return labels


def _one_spelling(counts: Counter[str], findings: Findings) -> dict[str, str]:
    """People type `Cat` and `cat` for one class. Single letters may be an alphabet, and stay apart."""
    spelled: dict[str, str] = {}
    for key, group in spellings(sorted(counts)).items():
        if len(key) == 1 and key.isalpha():
            spelled |= {name: name for name in group}
            continue
        spelled |= dict.fromkeys(group, usual := max(group, key=counts.__getitem__))
        if len(group) > 1:
            findings.warn(f"The labels {' and '.join(map(repr, group))} are taken as the one class {usual!r}.")
    return spelled


def _warn_of_gaps(listing: Listing, tables: dict[Path, LabelTable], findings: Findings) -> None:
    if missing := [path for path, name in zip(listing.paths, listing.names, strict=True) if name is None]:
        findings.warn(f"{next(iter(tables))} gives no class for {len(missing)} pictures, such as {missing[0]}.")
    for path, table in tables.items():
        if table.strangers:
            line, name = table.strangers[0]
            findings.warn(f"{len(table.strangers)} rows of {path} name no picture, such as {name!r} in line {line}.")
