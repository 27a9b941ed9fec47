from poll_pipeline.cli import main

main()
