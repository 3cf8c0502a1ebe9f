name: Release

on:
  push:
    tags: ["v*"]

# The jobs that install packages from elsewhere on the runner may only read.
permissions: {}

env:
  # GitHub's contexts do not name its container registry.
  REGISTRY: ghcr.io

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # An image's name must be in lower case, and a repository's need not be.
      - run: make release TAG="$GITHUB_REF_NAME" IMAGE="$REGISTRY/${GITHUB_REPOSITORY,,}"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  test:
    needs: build
    permissions:
      contents: read
    uses: ./.github/workflows/ci.yaml

  registry:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist/
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - name: Log in
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
      - name: Push the image
        run: |
          docker buildx build --platform linux/amd64,linux/arm64 --push \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" \
            --tag "$REGISTRY/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}" .
      # After the image, so that no chart names one that is missing.
      - name: Push the chart
        run: helm push dist/*.tgz "oci://$REGISTRY/${GITHUB_REPOSITORY,,}/charts"

  release:
    needs: registry
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist/
      - name: Publish the wheel and the chart
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          image="$REGISTRY/${GITHUB_REPOSITORY,,}" version="${GITHUB_REF_NAME#v}"
          cat >notes.md <<NOTES
          Read [the changelog]($GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/CHANGELOG.md) before you upgrade.

          - The command: download the wheel below, and \`pipx install\` it.
          - The chart: \`oci://$image/charts/gpuwarden --version $version\`
          - The image, which that chart uses by default: \`$image:$version\`
          NOTES
          gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --verify-tag \
            --title "gpuwarden $version" --notes-file notes.md
