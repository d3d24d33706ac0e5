version: 2

build:
  os: ubuntu-24.04
  tools:
    python: "3.14"
  jobs:
    # The generated parts of the pages are committed, so this build needs neither the package nor torch.
    install:
      - pip install "zensical>=0.1.9,<0.2"
    build:
      html:
        - zensical build --strict
        - mkdir -p "$READTHEDOCS_OUTPUT"
        - cp -r site "$READTHEDOCS_OUTPUT/html"
