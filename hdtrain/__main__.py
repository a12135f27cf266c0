import sys

from hdtrain.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
