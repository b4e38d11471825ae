"""The routes of a model that embeds or scores."""

from fastapi import APIRouter

router = APIRouter()
