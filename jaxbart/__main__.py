from jaxbart.cli.app import main

main()
