from tfos_app.cli import main

main()
