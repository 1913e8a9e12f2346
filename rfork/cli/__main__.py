"""`python -m rfork.cli`, for an image whose PATH lacks the script."""

from rfork.cli import main

raise SystemExit(main())
