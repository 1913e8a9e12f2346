name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  files:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Check that the tag is the version
        run: test "$GITHUB_REF_NAME" = "v$(make -s version)"
      - name: Build the wheel, the chart and the site
        run: |
          pip install build
          python -m build
          helm package charts/rfork --destination dist/chart
          make docs
          tar -czf "dist/rfork-$GITHUB_REF_NAME-manual.tar.gz" site
      - name: Attach them to a draft release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --draft --notes-file CHANGELOG.md dist/*.whl dist/*.tar.gz dist/chart/*

  image:
    needs: files
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      # Set this variable, and the two secrets below, to publish the image as well.
      IMAGE: ${{ vars.IMAGE_REPOSITORY || 'rfork' }}
    steps:
      - uses: actions/checkout@v4
      # vLLM's image does not fit beside the runner's toolchains.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - name: Build
        run: docker build -f examples/kubernetes/Dockerfile -t "$IMAGE:${GITHUB_REF_NAME#v}" .
      - name: Push
        if: vars.IMAGE_REPOSITORY != ''
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          printenv PASSWORD | docker login "${IMAGE%%/*}" --username "$USERNAME" --password-stdin
          docker push "$IMAGE:${GITHUB_REF_NAME#v}"
