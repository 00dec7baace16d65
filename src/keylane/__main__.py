from keylane.cli.main import main

main()
