"""`python -m xrayfuse`, which torchrun can start too."""

from xrayfuse.cli import main

raise SystemExit(main())
