from camotta.cli import main

raise SystemExit(main())
