"""No package but `storage` asks which store a path belongs to."""

import re
from pathlib import Path

import feedline

ASKING = re.compile(
    r"""is_remote|is_file_system|store_of|(Local|S3)(Blob|Store)|startswith\(\(?["']s3:"""
)


def test_only_storage_tells_the_stores_apart():
    package = Path(feedline.__file__).parent
    asking = {
        path.relative_to(package).parts[0]
        for path in package.rglob("*.py")
        if ASKING.search(path.read_text())
    }
    assert asking == {"storage"}
