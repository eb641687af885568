import sys

from installer.bundle.main import main

sys.exit(main(sys.argv[1:]))
