name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
  packages: write
jobs:
  publish:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      TOKEN: ${{ secrets.GITHUB_TOKEN }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - name: Check that the tag is the chart's version
        run: grep --fixed-strings --line-regexp "appVersion:${GITHUB_REF_NAME/v/ }" charts/breakeven/Chart.yaml
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Log in
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          echo "REGISTRY=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >> "$GITHUB_ENV"
      - name: Publish the images
        run: make images BUILD_FLAGS="--label org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - name: Publish the chart, with those images as its default
        run: |
          sed --in-place "s|^  registry: \"\"|  registry: $REGISTRY|" charts/breakeven/values.yaml
          helm package charts/breakeven --destination dist
          helm push dist/breakeven-*.tgz "oci://$REGISTRY/charts"
