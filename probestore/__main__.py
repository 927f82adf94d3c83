from probestore.cli import main

main()
