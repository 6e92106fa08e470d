"""`python -m coview.cli` is the `coview` command."""

from .main import main

raise SystemExit(main())
